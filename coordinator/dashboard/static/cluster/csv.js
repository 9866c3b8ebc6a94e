// A spreadsheet runs what follows one of these, at the start of a cell. Some end cells at `;`.
const FORMULA = /(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g;

export function toCsv(columns, rows) {
  const lines = [columns, ...rows.map((row) => columns.map((name) => row[name]))];
  return lines.map((cells) => `${cells.map(cell).join(",")}\n`).join("");
}

function cell(value) {
  const text = String(value).replace(FORMULA, "$1'");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

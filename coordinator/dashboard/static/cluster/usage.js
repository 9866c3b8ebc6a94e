import { h } from "../lib/dom.js";
import { download } from "../lib/files.js";
import { number } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { sum } from "../lib/math.js";
import { toCsv } from "./csv.js";
import { day, dotted, empty, field, figure, section, table, warning } from "./layout.js";
import { Resource } from "./resource.js";
import { cluster } from "./state.js";

const DAY_MS = 86_400_000;
const GROUPS = { day: "Day", key: "Key", model: "Model" };
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt",
  cached_tokens: "Cached",
  completion_tokens: "Generated",
  total_tokens: "Total tokens",
};

const query = { since: day(Date.now() - 29 * DAY_MS), until: "", by: Object.keys(GROUPS) };
const report = new Resource(() => `api/usage?${new URLSearchParams(query)}`);

// From the rows and not the query, which is ahead of them while they load.
const groupsOf = (rows) => Object.keys(GROUPS).filter((name) => name in rows[0]);

export function usagePage() {
  const rows = report.data?.usage ?? [];
  const save = () => download("tutti-usage.csv", toCsv([...groupsOf(rows), ...Object.keys(COUNTS)], rows));
  const action = h("button", { class: "small", "aria-disabled": !rows.length, onclick: save }, icon("export"), "Download CSV");
  const note = dotted(!cluster.now.admin && "Your key only", "Days are UTC");
  return section({ id: "usage", title: "Usage", note, action, created: (element) => report.watch(element) },
    h("div", { class: "filters" }, dayField("since", "From"), dayField("until", "To"), grouping()),
    report.show(({ usage, warnings }) => [
      h("div", { class: "warnings" }, warnings.map(warning)),
      usage.length ? [totals(usage), usageTable(usage)] : empty("No requests were counted on these days."),
    ].flat()));
}

function choose(choice) {
  Object.assign(query, choice);
  return report.load();
}

const dayField = (name, label) => field(label, h("input", {
  id: `usage-${name}`, type: "date", max: "9999-12-31", value: query[name],
  oninput: ({ target }) => choose({ [name]: target.value }),
}));

function grouping() {
  const box = ([name, title]) => {
    const checked = query.by.includes(name);
    const onchange = () => choose({ by: Object.keys(GROUPS).filter((each) => query.by.includes(each) !== (each === name)) });
    return h("label", { class: "tick" },
      h("input", { type: "checkbox", checked, disabled: checked && query.by.length === 1, onchange }), title);
  };
  return h("fieldset", {}, h("legend", {}, "Group by"), Object.entries(GROUPS).map(box));
}

const totals = (rows) => h("dl", { class: "card totals" },
  Object.entries(COUNTS).map(([name, title]) => figure(title, number(sum(rows.map((row) => row[name]))))));

function usageTable(rows) {
  const groups = groupsOf(rows);
  const columns = [
    ...groups.map((name) => ({ title: GROUPS[name], kind: name === "day" ? null : "name", cell: (row) => row[name] })),
    ...Object.entries(COUNTS).map(([name, title]) => ({ title, kind: "number", cell: (row) => number(row[name]) })),
  ];
  const latestAndLargestFirst = (a, b) => (b.day ?? "").localeCompare(a.day ?? "") || b.total_tokens - a.total_tokens;
  return table("usage", columns, rows.toSorted(latestAndLargestFirst), (row) => JSON.stringify(groups.map((name) => row[name])));
}

"""Images and PDFs to attach, and the bodies in which each API takes them."""

import base64
import io
import zlib

from PIL import Image, ImageDraw


def circle(colour="red", kind="PNG", side=256):
    image, file = Image.new("RGB", (side, side), "white"), io.BytesIO()
    ImageDraw.Draw(image).circle((side / 2, side / 2), side * 0.4, colour)
    image.save(file, kind)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(data)}"


SCAN = "q 612 0 0 792 0 0 cm /Scan Do Q "
LOGO = "q 40 0 0 40 0 0 cm /Scan Do Q "


def typed(*lines):
    return "BT /F 12 Tf 14 TL 72 700 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET "


def pdf(*pages, page="", catalog="", trailer="", objects=(), scan_side=1):
    """`pages` are content streams. `objects` are numbered from 5. The scan is one red pixel."""
    first = 5 + len(objects)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    image = f"/Subtype/Image/Width {scan_side}/Height {scan_side}/BitsPerComponent 8"
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        _stream("\xff\0\0", f"{image}/ColorSpace/DeviceRGB"),
        *objects,
    ]
    for index, content in enumerate(pages):
        resources = "/Resources<</Font<</F 3 0 R>>/XObject<</Scan 4 0 R>>>>"
        entries = f"/MediaBox[0 0 612 792]{resources}/Contents {first + 2 * index + 1} 0 R{page}"
        bodies += [f"<</Type/Page/Parent 2 0 R{entries}>>", _stream(content)]
    file, table = "%PDF-1.4\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<</Size {len(bodies) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(file)}\n%%EOF"
    return (file + table + end).encode("latin-1")


def _stream(content, entries=""):
    data = zlib.compress(content.encode("latin-1")).decode("latin-1")
    return f"<<{entries}/Filter/FlateDecode/Length {len(data)}>>\nstream\n{data}\nendstream"


def locked_pdf():
    lock = f"<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>"
    return pdf(typed("Secret"), objects=[lock], trailer="/Encrypt 5 0 R/ID[<00><00>]")


def part(dialect, data, media_type="image/png", **fields):
    """A file as a content part. `data` is bytes, or text to send as it is."""
    is_image = media_type.startswith("image/")
    url = data if isinstance(data, str) else data_url(data, media_type)
    if dialect.name == "messages":
        source = {"type": "url", "url": url}
        if isinstance(data, bytes):
            source = {"type": "base64", "media_type": media_type, "data": encoded(data)}
        return {"type": "image" if is_image else "document", "source": source}
    if dialect.name == "responses":
        if is_image:
            return {"type": "input_image", "image_url": url, "detail": "auto", **fields}
        key = "file_url" if url.startswith("http") else "file_data"
        return {"type": "input_file", key: url, **fields}
    if dialect.name == "ollama":
        return data if isinstance(data, str) else encoded(data)
    if is_image:
        return {"type": "image_url", "image_url": {"url": url, **fields}}
    return {"type": "file", "file": {"file_data": url, **fields}}


def asking(dialect, text, *parts):
    """A user's message: the parts, then the text."""
    if dialect.name == "ollama":
        return {"role": "user", "content": text, "images": list(parts)}
    kind = "input_text" if dialect.name == "responses" else "text"
    return {"role": "user", "content": [*parts, {"type": kind, "text": text}]}


def tool_turn(dialect, text, *parts):
    """A question, a call and its result, which holds the parts and the text."""
    question, result = {"role": "user", "content": "Look."}, asking(dialect, text, *parts)
    if dialect.name == "messages":
        call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        block = {"type": "tool_result", "tool_use_id": "c", "content": result["content"]}
        return [question, {"role": "assistant", "content": [call]}, result | {"content": [block]}]
    if dialect.name == "responses":
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "c", "output": result["content"]}
        return [question, call, output]
    call = {"id": "c", "function": {"name": "look", "arguments": {}}}
    result |= {"role": "tool", "tool_call_id": "c"}
    return [question, {"role": "assistant", "tool_calls": [call]}, result]

"""What servers and checkouts hand out in place of data, and when a file of that kind is real.

A pointer is never the data. A page or an error message can be, as in a crawl, so the file's name
decides, and where that says nothing, whether a web server sent it and what it says.
"""

import json
import re

PEEK_BYTES = 512
_JUDGED_BYTES = 64 << 10  # a page's title may lie behind its scripts
_LONGEST_POINTER = 1024
_LONGEST_NOTICE = 500  # characters that a reader sees; of a longer page only the title counts

_START = rb"(?is)(?:\xef\xbb\xbf)?\s*+(?:(?:<\?xml.*?\?>|<!--.*?-->)\s*)*+"
_PAGE = re.compile(_START + rb"<(!doctype\s+html|html|head|body|meta|title|script)[\s>]")
_XML_ERROR = re.compile(_START + rb"<(\w+:)?Error(Response)?[\s>].*<(\w+:)?(Code|Message)>")
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.")
_ANNEX_POINTER = re.compile(rb"(/|(\.\./)*\.git/)annex/objects/\S+--.*\s*\Z")
_DVC_POINTER = re.compile(rb"(?s)(\w+: [^\n]*\n)*outs:\r?\n *- (?=.*\b(md5|etag): ).*\bpath: ")
_ERROR_KEYS = {"error", "errors", "error_code", "error_summary", "detail", "message", "msg"}
_REFUSAL = re.compile(
    rb"(?i)\b((log|sign)[ -]?(in|on)\b|password|authenticat|unauthori[sz]ed|forbidden|denied|quota"
    rb"|rate.?limit|too many|limit (exceeded|reached)|not found|no.?such|expired|unavailable"
    rb"|captcha|just a moment|virus scan|invalid (token|credentials))"
)

# The endings of files that are pages, that may be any text, that are records, and that are no text.
_PAGES = {"html", "htm", "xhtml", "shtml", "php", "asp", "aspx", "jsp", "cfm", "cgi", "do", "vue"}
_TEXTS = {"txt", "text", "xml", "md", "log", "raw", "body", "page", "com", "org", "net", "edu"}
_RECORDS = {"csv", "tsv", "json", "jsonl", "ndjson"}
_BINARY = {
    *("7z", "bz2", "gz", "lz4", "rar", "tar", "tgz", "xz", "zip", "zst", "zstd"),
    *("arrow", "avro", "db", "feather", "lance", "mdb", "mds", "orc", "parquet", "pq", "sqlite"),
    *("bin", "h5", "hdf", "hdf5", "idx", "mat", "nc", "npy", "npz", "rec", "tfrecord", "tfrecords"),
    *("ckpt", "gguf", "msgpack", "onnx", "pb", "pickle", "pkl", "pt", "pth", "safetensors"),
    *("bmp", "dcm", "exr", "fits", "gif", "jpeg", "jpg", "nii", "png", "tif", "tiff", "webp"),
    *("avi", "flac", "m4a", "mkv", "mov", "mp3", "mp4", "ogg", "opus", "wav", "webm"),
    *("bam", "docx", "pdf", "xlsx"),
}
# Nearly all data is ruled out by this alone: an impostor is markup, or else a little text.
_COULD_BE_ONE = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:<|[\t\n\r -\xff]{1,4096}+\Z)")


def name_impostor(content: bytes | memoryview) -> str | None:
    """What it is, for content that is known to be wrong."""
    head = bytes(content[:PEEK_BYTES])
    return _pointer(head) or _markup(head)


def impostor_for(path: str, content: bytes | memoryview, is_served: bool) -> str | None:
    """What a file that starts with `content` is, if it cannot be the data that `path` names.

    `is_served` says that a web server sent it, which may answer any request with a refusal.
    """
    if not _COULD_BE_ONE.match(content):
        return None
    head, name = bytes(content[:_JUDGED_BYTES]), path.rpartition("/")[2].lower()
    endings = [re.sub(r"-\d+-of-\d+$", "", ending) for ending in name.split(".")[1:]]
    last = next((ending for ending in reversed(endings) if not _is_counter(ending)), "")
    if len(head) <= _LONGEST_POINTER and last != "dvc" and (pointer := _pointer(head)):
        return pointer
    if last in _BINARY:
        return _markup(head) or _json_error(head) or _notice(head)
    if last in _RECORDS and (markup := _markup(head)):
        return markup
    if not is_served or last in _PAGES:
        return None
    if last.isalnum() and last not in _TEXTS and (markup := _markup(head)):
        return markup
    what = _markup(head) or _json_error(head)
    return what if what and _is_refusal(head) and not _REFUSAL.search(_words_of(name)) else None


def _is_counter(ending: str) -> bool:
    """As in x.tar.001, x.tar.part07 and x.tar.ab."""
    return bool(re.fullmatch(r"(part)?[-_]?(\d+|a[a-z])", ending))


def _pointer(head: bytes) -> str | None:
    if _LFS_POINTER.match(head):
        return "a Git LFS pointer (`git lfs pull` fetches the real file)"
    if _ANNEX_POINTER.match(head):
        return "a git-annex pointer (`git annex get` fetches the real file)"
    if _DVC_POINTER.match(head):
        return "a DVC pointer (`dvc pull` fetches the real file)"
    return None


def _markup(head: bytes) -> str | None:
    if _PAGE.match(head):
        return "an HTML page (perhaps a login page: check the URL and your credentials)"
    if _XML_ERROR.match(head):
        return "an error message in XML (check the URL and your credentials)"
    return None


def _json_error(head: bytes) -> str | None:
    """An object that is mostly a message. A record that has a field of such a name is not."""
    if not head.lstrip().startswith(b"{"):
        return None
    try:
        fields = {key.lower(): value for key, value in json.loads(head).items()}
    except (ValueError, RecursionError):
        return None
    said = [value for key, value in fields.items() if key in _ERROR_KEYS and value]
    is_error = len(fields) <= 6 and any(isinstance(each, str | dict | list) for each in said)
    return "an error message in JSON (check the URL and your credentials)" if is_error else None


def _notice(head: bytes) -> str | None:
    is_notice = len(head) <= _LONGEST_NOTICE and _REFUSAL.search(head)
    return "an error message (check the URL and your credentials)" if is_notice else None


def _is_refusal(head: bytes) -> bool:
    """Whether it asks for a login, or says that the data is not to be had."""
    if _XML_ERROR.match(head):
        return True
    titles = re.findall(rb"(?i)<title[^<>]*>([^<]*)", head)[:1]
    shown = b" ".join(re.sub(rb"(?is)<(script|style)\b.*?(</\1>|\Z)|<[^<>]*>", b" ", head).split())
    is_short = len(head) < _JUDGED_BYTES and len(shown) <= _LONGEST_NOTICE
    return any(map(_REFUSAL.search, [shown] if is_short else titles))


def _words_of(name: str) -> bytes:
    return name.replace("_", " ").encode(errors="replace")

from stagein.reports.markup import markdown_table, text_table
from stagein.reports.model import Span, Table, code, number

TABLE = Table(
    ("File", "Bytes", "State"),
    [(code("a|b"), number(1200), Span("missing", "bad")), ("two\n*lines*", number(7), "")],
    title="Files",
    left_out=3000,
)


def test_a_terminal_gets_aligned_columns_and_one_line_for_each_row():
    assert text_table(TABLE).splitlines() == [
        "File          Bytes  State",
        "a|b           1,200  missing",
        "two\\n*lines*      7",
        "and 3,000 more",
    ]


def test_markdown_escapes_text_and_makes_a_list_of_a_table_without_headings():
    assert markdown_table(TABLE).splitlines() == [
        "## Files",
        "",
        "| File            | Bytes | State       |",
        "| --------------- | ----- | ----------- |",
        r"| `a\|b`          | 1,200 | **missing** |",
        r"| two\\n\*lines\* |     7 |             |",
        "",
        "And 3,000 more.",
    ]
    assert markdown_table(Table((), [["<b>", code("`")]])) == "- &lt;b&gt; `` ` ``"

"""One model of tables and reports, with its terminal, Markdown and HTML forms."""

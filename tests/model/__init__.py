"""Random sequences of commands and mishaps, compared with a simple model of the source and DEST.

    for each step:
        change the source, or DEST, or run a command, which may be killed
        keep those states of the model that allow what the command answered
        keep those that allow what `check` says and the tree holds
        fail if none is left

The model knows only the manual. It reads no state file and shares no code with the product.

| To add            | Write                                                          |
|-------------------|----------------------------------------------------------------|
| A file format     | A function and a line of `FORMATS`, in formats.py              |
| A kind of source  | A method and a line of `KINDS`, in source.py                   |
| An option of sync | A line of `OPTIONS` in machine.py, and its meaning in states.py |
| A command         | A function in commands.py and in states.py, and a rule         |

`python -m tests.model --steps 20000 --seed 7` runs it. A failure prints its steps as Python.
"""

"""The table reader. `datamodule` runs these steps for training, and `inputs` for new rows.

1. `io` opens the source, with `delimited` for text files, and `rows` finds the header and the data rows.
2. `columns` selects the inputs and the targets. `parsing` fits their formats, with the parsers in `values`.
3. `encoding` converts the inputs to float32, and `checks` summarizes them and warns about leakage.
"""

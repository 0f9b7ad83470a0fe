"""One reader for each file format, and detection.

A reader is a module with:

- `ENTRY`: how a worker enters a file midway (see `Entry`);
- `OPTIONS`: the fields of `ReadOptions` that have an effect on it;
- `settle(source, layout, options)`: decides once what holds for the whole file;
- `scan(view)`: cuts the file into raw records, each with its line, and does little else;
- `parse(raw, layout)`: makes a `Record` of one, or raises `Rejected`.

Formats that hold rows or objects are containers, and `rows.Reader` makes a reader of each.
"""

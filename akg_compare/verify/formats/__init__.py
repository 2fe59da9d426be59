"""Readers of tensor files. They list tensors from the headers and hand out data in blocks.

`registry` has a row for each format, and `checkpoint` opens a path. A reader returns a `Listing`
that accounts for every byte of its file, with what it cannot compare in `unread`.
"""

"""Stores any set of files as chunks that are named by their content, so that nothing is stored twice.

A file is cut into **chunks**. New chunks are compressed together into **packs**, which never change. A **layout** says
which stretches of which packs make up each file. Nothing here knows what the files are for, or where packs are kept.

No Python statement runs for each chunk: a gigabyte of memory has 262,144. Lists of chunks go through `map` and
`itertools`, and Python loops only over batches, packs and runs of chunks that lie side by side.
"""

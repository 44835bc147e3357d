"""Stores a tree of folders as a packed snapshot, which is then sent, shared and collected like any other.

The snapshot's layout has two files, the tree's **index** and its **head**. The index lists every name, and says where
in the snapshot's other packs each file's **blocks** are. So a listing needs none of the data, and neither does the next
copy: it compares the tree with its **base**'s index, and stores only the blocks that differ.

An index is only ever streamed. Memory grows with the names in one folder, with the folders that have changed, with the
files that have several names, and by 20 bytes with each scattered change. It does not grow with a file's size.

Whoever writes the tree chooses every name and link in it. So all is opened by descriptor, and no link is followed.
"""

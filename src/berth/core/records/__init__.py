"""What the server stores. These types, and the kinds' subclasses of them, are the database's format.

A field may be added only with a default. Tags and the stored names of fields never change, so a field that is renamed
keeps its stored name with `field(name=...)`.
"""

"""The process runtime: a task is a plain process with a working folder. It needs no root and hides nothing."""

"""Building images. The server drives a build, and every step of it runs in a sandbox, as an ordinary actor.

`requests` has the operations, and `running` what surrounds any build. `stages` follows a recipe in a `workshop`, whose
sandboxes get files by `copying`. `capture` turns what one has written into a layer, as it does for `saving` an actor.
"""

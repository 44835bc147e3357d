"""Where volumes are, who may write to each, and when it is copied.

A volume is **current** while the server's copy has all that was written to it. Then it can go to any node, and its
disk is only a cache. Letting a writer in ends that, in the commit that makes the attempt. It is current again once a
copy is stored that was ordered after the last writer was known to have ended. In between it stays on its node, and only
a user can give up what is there.
"""

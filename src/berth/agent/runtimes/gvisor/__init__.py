"""The gVisor runtime: sandboxes whose memory and files can be saved and restored."""

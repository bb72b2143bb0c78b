"""An HTTP server for one bank. It only reads, unless it is started to teach."""

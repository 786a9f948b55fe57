from outsize.server.processor import RequestProcessor

__all__ = ["RequestProcessor"]

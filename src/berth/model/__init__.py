"""The words that every part of Berth shares: specs, status, wire messages and errors."""

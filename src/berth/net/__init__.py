"""Networking that servers, agents and clients share."""

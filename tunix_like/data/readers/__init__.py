"""Parses files into records with random access, and serves those as rows."""

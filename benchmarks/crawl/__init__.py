"""Preparing a crawl: time, memory and storage by size, and tokenising beside datatrove's own step."""

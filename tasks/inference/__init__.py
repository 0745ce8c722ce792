"""Running models: sessions, probes, and isolation from a runtime that crashes."""

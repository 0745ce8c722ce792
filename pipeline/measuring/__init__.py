"""The jobs that several verbs share: recording, scoring and timing."""

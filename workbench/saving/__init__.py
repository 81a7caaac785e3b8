"""Models that leave the workbench: saved, restored, streamed and exported."""

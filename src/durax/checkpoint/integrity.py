from durax.checkpoint.manifest import check_files, read_manifest, take_inventory

__all__ = ["check_files", "read_manifest", "take_inventory"]

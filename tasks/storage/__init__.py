"""Files on a disk and objects in a bucket, behind the same paths."""

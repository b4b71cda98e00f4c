"""The native library, which is installed into this package, and its one caller."""

"""Speed and memory, measured beside peers. `make bench` runs these; see docs/performance.md."""

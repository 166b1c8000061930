"""How a route earns its place: seeded problems, checks against the reference, timings, and the record of both."""

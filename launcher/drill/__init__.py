"""`lockstep drill`: inject each kind of fault into a private server under load, and measure what callers see."""

"""The ops that only the adapters of `kernmill.compat` call."""

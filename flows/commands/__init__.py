"""The subcommands of `funnel-router`, one per file. Each imports heavy libraries only when it runs."""

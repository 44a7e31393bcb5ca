"""The subcommands of `funnel-router`. Each imports what is heavy only when it runs."""

"""An OpenAI-compatible proxy that sends each request to where its prefix is cached. See docs/gateway.md."""

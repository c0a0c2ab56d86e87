"""The operator's page. The server renders each view whole, and the scripts merge it into what the browser shows."""

"""What keeps a store's sessions moving: schedules, retries and notifications."""

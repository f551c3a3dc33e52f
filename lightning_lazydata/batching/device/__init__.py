"""What happens to a batch on the Trainer's device."""

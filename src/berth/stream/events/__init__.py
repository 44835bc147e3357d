"""What every layer does with events: encoding them, hashing their keys and counting them."""

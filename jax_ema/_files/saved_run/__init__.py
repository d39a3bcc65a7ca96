"""What a stored run says about itself: its links, their averages, their networks and its step."""

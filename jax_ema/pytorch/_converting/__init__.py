"""State dicts to Flax trees and back, by each layer's kind and never by its shape."""

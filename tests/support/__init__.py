"""What tests share: tiny models, graphs, stand-ins and judges."""

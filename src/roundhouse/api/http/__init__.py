"""What all routes share: listening, access, bodies, errors and streams."""

"""Running a method: the one loop, its optimizer, monitors and checkpoints."""

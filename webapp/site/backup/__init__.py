"""One ZIP file that holds a whole installation, in a form that does not depend on the kind of database."""

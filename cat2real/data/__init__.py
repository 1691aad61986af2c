"""Tables, annotations, folders and images as users have them; and safe writing."""

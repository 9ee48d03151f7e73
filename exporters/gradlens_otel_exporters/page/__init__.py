"""The page: live, for stored runs, as one offline file, and as a figure."""

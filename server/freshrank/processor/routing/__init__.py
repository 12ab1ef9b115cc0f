"""Routes: names that divide their requests among models, and copy some to others."""

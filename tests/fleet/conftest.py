from outsize.ranks.ray_cluster import require_ray

require_ray("These tests", None)  # Before any of them imports it.

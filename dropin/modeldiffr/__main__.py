from insidellms_ray.cli import modeldiffr

modeldiffr(prog_name="modeldiffr")

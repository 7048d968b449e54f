/* Makes a real srun accept pyxis's options, and hands their values to the task as STUB_*. It starts no container. */
#include <slurm/spank.h>
#include <string.h>

SPANK_PLUGIN(pyxis_stub, 1)

static const char *names[] = {"STUB_IMAGE", "STUB_MOUNTS", "STUB_WORKDIR", "STUB_NAME"};
static char *values[4];

static int remember(int option, const char *value, int remote) {
  values[option] = strdup(value);
  return 0;
}

struct spank_option spank_options[] = {
    {"container-image", "IMAGE", "stub", 1, 0, remember},
    {"container-mounts", "MOUNTS", "stub", 1, 1, remember},
    {"container-workdir", "FOLDER", "stub", 1, 2, remember},
    {"container-name", "NAME", "stub", 1, 3, remember},
    SPANK_OPTIONS_TABLE_END,
};

int slurm_spank_task_init(spank_t spank, int count, char **arguments) {
  for (int option = 0; option < 4; option++)
    if (values[option]) spank_setenv(spank, names[option], values[option], 1);
  return 0;
}

#include <gpud/gpud.h>
#include <stdio.h>

int main(void)
{
    float image[8][8] = {{0}}, p[10];
    for (int y = 0; y < 8; y++)
        image[y][3] = image[y][4] = 16; /* A stroke from top to bottom. */
    gpud_tensor in = {"pixels", GPUD_FLOAT32, 2, {1, 64}, image, sizeof image, 0, 0};
    gpud_tensor out = {"probabilities", GPUD_FLOAT32, 2, {1, 10}, p, sizeof p, 0, 0};
    gpud_client *client = NULL;
    gpud_model *model = NULL;
    gpud_error err;
    int failed = gpud_connect(NULL, NULL, &client, &err) ||
                 gpud_model_open(client, "digits", NULL, &model, &err) ||
                 gpud_infer(model, &in, 1, &out, 1, NULL, &err);
    failed ? fprintf(stderr, "%s\n", err.message) : printf("P(it is a 1) = %.3f\n", p[1]);
    gpud_close(client);
    return failed;
}

/* Evaluates chess positions with the quantised.bin of nnue.py, in integers only.
 *
 * It begins at the starting position and reads moves as pairs of squares (a1 is 0, h8 is 63). After
 * each move it prints the score in centipawns for the side to move. The host must be little-endian. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { BUCKETS = 8, QA = 255, QB = 64, CENTIPAWNS = 400 };

static struct {
    int16_t feature_weights[768][HIDDEN], feature_bias[HIDDEN];
    int16_t output_weights[BUCKETS][2][HIDDEN], output_bias[BUCKETS];
} net;

static const char PIECES[] = "PNBRQKpnbrqk";
static char board[] = "RNBQKBNRPPPPPPPP................................pppppppprnbqkbnr";
static int16_t accumulators[2][HIDDEN]; /* White's view, and Black's */
static int piece_count;

/* Adds the piece on `square` to both accumulators, or removes it if `sign` is -1. */
static void update(int square, int sign) {
    if (board[square] == '.') return;
    const int piece = (int)(strchr(PIECES, board[square]) - PIECES);
    const int features[2] = {64 * piece + square, 64 * ((piece + 6) % 12) + (square ^ 56)};
    for (int view = 0; view < 2; view++)
        for (int k = 0; k < HIDDEN; k++)
            accumulators[view][k] += sign * net.feature_weights[features[view]][k];
    piece_count += sign;
}

static int evaluate(int side_to_move) {
    const int bucket = (piece_count - 2) / (32 / BUCKETS);
    int64_t sum = 0; /* in units of 1 / (QA * QA * QB) */
    for (int view = 0; view < 2; view++)
        for (int k = 0; k < HIDDEN; k++) {
            const int value = accumulators[view ^ side_to_move][k];
            const int clipped = value < 0 ? 0 : value > QA ? QA : value;
            sum += clipped * clipped * net.output_weights[bucket][view][k];
        }
    return (int)((sum / QA + net.output_bias[bucket]) * CENTIPAWNS / (QA * QB));
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || fread(&net, sizeof net, 1, file) != 1) {
        fputs("give the path of a quantised.bin of this size\n", stderr);
        return 1;
    }
    fclose(file);
    for (int view = 0; view < 2; view++)
        memcpy(accumulators[view], net.feature_bias, sizeof net.feature_bias);
    for (int square = 0; square < 64; square++) update(square, 1);

    unsigned from, to;
    for (int side = 1; scanf("%u %u", &from, &to) == 2 && from < 64 && to < 64; side ^= 1) {
        update(from, -1);
        update(to, -1);
        board[to] = board[from];
        board[from] = '.';
        update(to, 1);
        printf("%d\n", evaluate(side));
    }
    return 0;
}

// What kernels call in the executor.
struct Index { unsigned x, y, z; };

extern "C" {
Index standin_thread();
Index standin_block();
Index standin_block_size();
int standin_lane();
void* standin_shared(int number, unsigned long bytes);

void standin_yield();
void standin_spin();
void standin_barrier();
unsigned standin_ballot(bool vote);
void standin_shuffle(void* value, int bytes, int source_lane);

void standin_access(const void* at, unsigned long bytes);
void standin_move(void* to, const void* from, unsigned long bytes);
bool standin_compare_and_swap(void* to, void* expected, const void* wanted, int bytes);

unsigned short standin_to_half(double value);
float standin_from_half(unsigned short bits);
unsigned short standin_to_bfloat16(double value);
float standin_from_bfloat16(unsigned short bits);
}

// Attention for tokens that are alone in their sequence, as in decoding. Reading the KV cache once is the
// bound, and only the device knows the lengths. So every block counts the tiles of all the tokens and KV
// heads, and takes an equal run of them, as in stream-K: one long sequence spreads over the chip, and many
// short ones share a block. The last block to finish a head that was cut combines its parts, in a fixed
// order. Where whole heads share out about as evenly, none is cut.
//
// Tiles are counted and shared out in spans. A span is one tile, unless their count could pass 32 bits.
//
// A wave takes 16 keys of each tile, and has its own software pipeline and its own online softmax. The query
// heads of a group are the rows of S = Q K', and the columns of O' = V' P'. On AMD's chips that pipeline is
// in registers: see kernels/matrix/amd_decoding.cuh.
//
// An fp8 cache is widened to float16 in registers, which takes one instruction for a pair. So queries of
// bfloat16 are scaled by a power of two into that type too.
//
// All layers read the same indices. The first lets no later kernel start until they are written, so the
// others plan their work and ask L2 for their first keys before their PDL wait.
//
// Config gives what paged_attention.cuh reads, with a `group` of at most 8, or on AMD 16; `dim`, a multiple
// of 64 that holds a head; the pipeline's `stages`; the number of `key_heads`; and whether it `follows` such
// a first layer. With `tokens_per_tile` above 1, it leaves the longer runs to that kernel.
#pragma once

#include "kernels/matrix/paged_attention.cuh"
#if defined(INGOT_CDNA) || defined(INGOT_RDNA)
#include "kernels/matrix/amd_decoding.cuh"
#else
#include "kernels/matrix/mma_instructions.cuh"
#endif

template <class Config>
class PagedDecoding {
 public:
  INGOT_DEVICE PagedDecoding(const PagedAttention<Config>& problem, Divisor tiles_per_span)
      : p_(problem), tiles_per_span_(tiles_per_span) {}

  INGOT_DEVICE void run() {
    if constexpr (!plans_early) pdl_wait();
    pdl_launch_dependents();
    plan();
    if (begin_ >= end_) return pdl_wait();
    INGOT_NO_UNROLL
    for (int span = begin_; span < end_;) {
      const Piece piece = piece_at(span);
      attend(piece);
      sync_block();
      finish(piece);
      span += tiles_per_span_.divide(piece.end - piece.begin);
      if (span < end_) sync_block();
    }
  }

 private:
  using T = typename Config::Type;
  using Cache = typename Config::Cache;
  using Softmax = OnlineSoftmax<Config>;
  static constexpr int waves = Config::waves;
  static constexpr int threads = wave_size * waves;
  static constexpr int tile_keys = 16 * waves;
  static constexpr int dim = Config::dim;
  static constexpr int chunk_bytes = 16 * dim * sizeof(Cache);
  /// A head's unnormalised O is followed by its maximum score and its sum of weights.
  static constexpr int pitch = dim + 4;
  static constexpr int part_floats = Config::group * pitch;
  // The simulator lets nothing be read before the wait.
#if defined(INGOT_SIMULATED)
  static constexpr bool plans_early = false;
#else
  static constexpr bool plans_early = Config::follows;
#endif
  static_assert(Config::group <= (has_async_copies ? 8 : 16) && Config::page_size % 16 == 0);

  /// The tiles from `begin` to `end` of one token, for one group of heads. The last may lie past its keys.
  struct Piece {
    int token;
    int head_group;
    int sequence;
    int position;
    int begin;
    int end;
    /// Those that share all its tiles.
    int first_block;
    int blocks;
    /// Whether it is the block's first.
    bool is_first;

    INGOT_DEVICE int key_head() const { return head_group / Config::groups_per_head; }
  };

  /// A wave's part takes the place of its pipeline.
  static INGOT_DEVICE char* own_memory(int wave) {
    return shared_memory() +
           (has_async_copies ? wave * Config::stages * 2 * chunk_bytes : wave * 4 * part_floats);
  }
  static INGOT_DEVICE float* part_of(int wave) { return reinterpret_cast<float*>(own_memory(wave)); }
  /// Two words for each wave.
  static INGOT_DEVICE int* notes() { return reinterpret_cast<int*>(own_memory(waves)); }
  /// For each token and one more, the spans that one group of heads has before it.
  static INGOT_DEVICE int* starts() { return notes() + 2 * waves; }

  static INGOT_DEVICE int first_key(int position) {
    return Config::window > 0 ? larger<int>(position - (Config::window - 1), 0) : 0;
  }

  INGOT_DEVICE int spans_of(int token) const {
    const auto position = static_cast<int>(p_.positions[token]);
    const int last_tile = (position - first_key(position) / 16 * 16) / tile_keys;
    return p_.is_alone(token) ? tiles_per_span_.divide(last_tile) + 1 : 0;
  }

  /// Fills `starts`, and returns the most spans that a token has.
  INGOT_DEVICE int count_spans() const {
    constexpr int at_once = Config::tokens_per_tile > 1 ? 4 : 1;
    INGOT_NO_UNROLL
    for (int first = thread_id(); first < p_.tokens; first += at_once * threads) {
      int spans[at_once];
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) spans[i] = spans_of(smaller(first + i * threads, p_.tokens - 1));
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        if (first + i * threads < p_.tokens) starts()[first + i * threads] = spans[i];
      }
    }
    sync_block();
    const int run = (p_.tokens + threads - 1) / threads;
    const int first = smaller(thread_id() * run, p_.tokens);
    const int end = smaller(first + run, p_.tokens);
    int own = 0;
    int most = 0;
    INGOT_NO_UNROLL
    for (int token = first; token < end; ++token) {
      own += starts()[token];
      most = larger(most, starts()[token]);
    }
    int through = own;
    INGOT_UNROLL
    for (int distance = 1; distance < wave_size; distance *= 2) {
      const int earlier = shuffle(through, (lane_id() - distance) & (wave_size - 1));
      through += lane_id() >= distance ? earlier : 0;
      most = larger(most, shuffle_xor(most, distance));
    }
    if (lane_id() == wave_size - 1) {
      notes()[wave_id()] = through;
      notes()[waves + wave_id()] = most;
    }
    sync_block();
    int before = through - own;
    INGOT_UNROLL
    for (int wave = 0; wave < waves; ++wave) {
      before += wave < wave_id() ? notes()[wave] : 0;
      most = larger(most, notes()[waves + wave]);
    }
    INGOT_NO_UNROLL
    for (int token = first; token < end; ++token) {
      const int spans = starts()[token];
      starts()[token] = before;
      before += spans;
    }
    if (thread_id() == threads - 1) starts()[p_.tokens] = before;
    sync_block();
    return same_in_wave(most);
  }

  INGOT_DEVICE void plan() {
    // What cutting heads costs a block, in spans of one tile.
    constexpr int cost_of_cuts = 192 / tile_keys + 1;
    const int most = count_spans();
    const int groups = p_.key_heads.value;
    const int total = starts()[p_.tokens] * groups;
    share_ = static_cast<u32>(total + block_count() - 1) / block_count();
    begin_ = block_id() * share_;
    end_ = smaller(begin_ + share_, total);
    const int heads = static_cast<u32>(p_.tokens * groups + block_count() - 1) / block_count();
    if (heads * most > share_ + share_ / 8 + cost_of_cuts) return;
    const auto start_of = [&](int head) {
      const int token = p_.key_heads.divide(head);
      if (token >= p_.tokens) return total;
      return starts()[token] * groups + (head - token * groups) * (starts()[token + 1] - starts()[token]);
    };
    begin_ = start_of(block_id() * heads);
    end_ = start_of((block_id() + 1) * heads);
  }

  INGOT_DEVICE Piece piece_at(int span) const {
    const int place = p_.key_heads.divide(span);
    Piece piece = {.is_first = span == begin_};
    INGOT_NO_UNROLL
    for (int end = p_.tokens; end - piece.token > 1;) {
      const int middle = (piece.token + end) / 2;
      const bool is_before = starts()[middle] <= place;
      piece.token = is_before ? middle : piece.token;
      end = is_before ? end : middle;
    }
    piece.sequence = static_cast<int>(p_.sequences[piece.token]);
    piece.position = static_cast<int>(p_.positions[piece.token]);
    const int spans = starts()[piece.token + 1] - starts()[piece.token];
    const u32 within = span - starts()[piece.token] * p_.key_heads.value;
    piece.head_group = within / spans;
    const int begin = within - piece.head_group * spans;
    const int end = smaller(spans, begin + end_ - span);
    piece.begin = begin * tiles_per_span_.value;
    piece.end = end * tiles_per_span_.value;
    piece.first_block = static_cast<u32>(span - begin) / share_;
    piece.blocks = end - begin == spans
                       ? 1
                       : static_cast<u32>(span - begin + spans - 1) / share_ - piece.first_block + 1;
    return piece;
  }

  /// The first of this wave's keys in a tile.
  static INGOT_DEVICE int key_in(const Piece& piece, int tile) {
    return first_key(piece.position) / 16 * 16 + tile * tile_keys + 16 * wave_id();
  }

  static INGOT_DEVICE bool has_chunk(const Piece& piece, int tile) {
    return tile < piece.end && key_in(piece, tile) <= piece.position;
  }

  /// Each lane finds the page of one tile, from this one on.
  INGOT_DEVICE int pages_from(const Piece& piece, int tile) const {
    if constexpr (Config::page_size == 0) {
      return piece.sequence;
    } else {
      if (!has_chunk(piece, tile + lane_id())) return 0;
      const int column = static_cast<u32>(key_in(piece, tile + lane_id())) / Config::page_size;
      return static_cast<int>(p_.table[piece.sequence * p_.table_columns + column]);
    }
  }

  /// The number of a key among the rows of the whole cache, which is dense.
  INGOT_DEVICE i64 line_of(const Piece& piece, int key, int page) const {
    const i64 head = static_cast<i64>(page) * Config::key_heads + piece.key_head();
    return Config::page_size > 0 ? head * Config::page_size + (key & (Config::page_size - 1))
                                 : head * p_.keys + key;
  }

  static INGOT_DEVICE bool sees(const Piece& piece, int key) {
    return key <= piece.position && (Config::window == 0 || key >= first_key(piece.position));
  }

#if defined(INGOT_CDNA) || defined(INGOT_RDNA)
  /// Leaves each wave's part in shared memory. The next keys load during the softmax, and the next values
  /// while those are multiplied.
  INGOT_DEVICE void attend(const Piece& piece) const {
    const int head = piece.head_group * Config::group + smaller(amd::member(), Config::group - 1);
    amd::DecodingWave<T, dim, Softmax> wave(p_.q.at(0, head, piece.token), p_.head_dim);
    int pages = 0;
    const auto find_line = [&](int tile) {
      const int turn = static_cast<u32>(tile - piece.begin) % wave_size;
      if (turn == 0) {
        pages = pages_from(piece, tile);
        compute_by_now(pages);
      }
      return line_of(piece, key_in(piece, tile), same_in_wave(shuffle(pages, turn)));
    };
    // A slot that the token does not see may hold NaN, and arrives as zeros.
    const auto seen_in = [&](int tile) {
      return [&piece, tile](int key) { return (tile < piece.end) & sees(piece, key_in(piece, tile) + key); };
    };
    i64 line = find_line(piece.begin);
    wave.load_keys(p_.k.data + line * p_.head_dim, p_.head_dim, seen_in(piece.begin));
    wave.load_values(p_.v.data + line * p_.value_dim, p_.value_dim, seen_in(piece.begin));
    INGOT_NO_UNROLL
    for (int tile = piece.begin; has_chunk(piece, tile); ++tile) {
      line = find_line(tile + 1);
      wave.multiply_keys();
      wave.load_keys(p_.k.data + line * p_.head_dim, p_.head_dim, seen_in(tile + 1));
      wave.multiply_values([&](float score, int key) {
        const float finished = p_.scaled(score);
        return seen_in(tile)(key) ? finished : -infinity;
      });
      wave.load_values(p_.v.data + line * p_.value_dim, p_.value_dim, seen_in(tile + 1));
    }
    wave.store(part_of(wave_id()) + amd::member() * pitch, amd::member() < Config::group);
  }
#else
  static INGOT_DEVICE int quad() { return lane_id() / 4; }
  static INGOT_DEVICE int member() { return lane_id() % 4; }
  static constexpr bool is_fp8 = PagedAttention<Config>::has_fp8_pages;
  /// The type of the MMAs' operands.
  using Operand = Choose<is_fp8, f16, T>;
  /// A key's pieces of 16 bytes.
  static constexpr int pieces = dim * sizeof(Cache) / 16;

  /// Where a piece lies in a chunk of keys or of values. The swizzle spares ldmatrix bank conflicts.
  static INGOT_DEVICE int place_of(int key, int piece) {
    return 16 * (key * pieces + (piece ^ (pieces % 8 == 0 ? key % 8 : key / 2 % 4)));
  }

  /// Two of a word's fp8 codes, as float16.
  static INGOT_DEVICE u32 halves(u32 word, int low, int high) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<u16>(__byte_perm(word, 0, high << 4 | low))));
    return pair;
#else
    const Vector<f8e4m3fn, 4> codes = {{word}};
    return pack_halves(decode(codes[low]), decode(codes[high]));
#endif
  }

  /// Fragment A of each step, of which rows 8 to 15 are left out. With an fp8 cache a lane takes four
  /// adjacent elements of each 16, as it does of a key. Gives what the scores must be multiplied by.
  INGOT_DEVICE float load_query(u32 (&q)[dim / 8], const T* query) const {
    INGOT_UNROLL
    for (int i = 0; i < dim / 8; ++i) {
      const int element = is_fp8 ? i / 2 * 16 + 4 * member() + i % 2 * 2 : 8 * i + 2 * member();
      q[i] = 8 * i < p_.head_dim ? load_vector<2>(query + element).words[0] : 0;
    }
    if constexpr (is_same<Operand, T>) return 1;
    const auto low = [](u32 pair) { return bit_cast<float>(pair << 16); };
    const auto high = [](u32 pair) { return bit_cast<float>(pair & 0xffff0000U); };
    float most = 0;
    INGOT_UNROLL
    for (const u32 pair : q) most = fmaxf(most, fmaxf(fabsf(low(pair)), fabsf(high(pair))));
    most = fmaxf(most, shuffle_xor(most, 1));
    most = fmaxf(most, shuffle_xor(most, 2));
    // The largest element comes to lie between 2^14 and 2^15.
    const u32 exponent = larger(bit_cast<u32>(most) >> 23, 15U) - 14;
    const float factor = bit_cast<float>((254 - exponent) << 23);
    INGOT_UNROLL
    for (u32& pair : q) pair = pack_halves(low(pair) * factor, high(pair) * factor);
    return bit_cast<float>(exponent << 23);
  }

  /// Two pieces of all 16 keys or values.
  template <bool transposed>
  static INGOT_DEVICE void load_pieces(u32 (&words)[4], const char* chunk, int pair) {
    ldmatrix<transposed>(words,
                         chunk + place_of(lane_id() / 16 * 8 + lane_id() % 8, 2 * pair + lane_id() / 8 % 2));
  }

  static INGOT_DEVICE void multiply_keys(float (&s)[2][4], const u32 (&q)[dim / 8], const char* keys) {
    u32 k[4];
    INGOT_UNROLL
    for (int i = 0; i < dim / 16; ++i) {
      if (!is_fp8 || i % 2 == 0) load_pieces<false>(k, keys, is_fp8 ? i / 2 : i);
      const u32 a[4] = {q[2 * i], 0, q[2 * i + 1], 0};
      INGOT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 codes = k[2 * half + i % 2];
        mma<Operand, Operand, float>(s[half], a, is_fp8 ? halves(codes, 0, 1) : k[2 * half],
                                     is_fp8 ? halves(codes, 2, 3) : k[2 * half + 1]);
      }
    }
  }

  /// Of each 16 elements, a lane's two rows are quad and 8 + quad. In fp8 they are 2 * quad and the next.
  static INGOT_DEVICE void multiply_values(float (&o)[dim / 16][4], const float (&factors)[2],
                                           const Vector<Operand, 4>& weights, const char* values) {
    u32 v[4];
    INGOT_UNROLL
    for (int i = 0; i < dim / 16; ++i) {
      if (!is_fp8 || i % 2 == 0) load_pieces<true>(v, values, is_fp8 ? i / 2 : i);
      u32 a[4];
      INGOT_UNROLL
      for (int e = 0; e < 4; ++e) {
        a[e] = is_fp8 ? halves(v[e / 2 * 2 + i % 2], e % 2, 2 + e % 2) : v[e];
        o[i][e] *= factors[e % 2];
      }
      mma<Operand, Operand, float>(o[i], a, weights.words[0], weights.words[1]);
    }
  }

  INGOT_DEVICE void prefetch_chunk(const Piece& piece, int tile, int page) const {
    if (!has_chunk(piece, tile)) return;
    const int key = key_in(piece, tile);
    const int keys = smaller(piece.position + 1 - key, 16);
    const i64 line = line_of(piece, key, page);
    prefetch_range(p_.k.data + line * p_.head_dim, keys * p_.head_dim * sizeof(Cache));
    prefetch_range(p_.v.data + line * p_.value_dim, keys * p_.value_dim * sizeof(Cache));
  }

  /// A slot that the token does not see may hold NaN, and arrives as zeros.
  INGOT_DEVICE void copy_chunk(const Piece& piece, int tile, int page, int stage) const {
    if (has_chunk(piece, tile)) {
      const int key = key_in(piece, tile);
      const i64 line = line_of(piece, key, page);
      const Cache* const keys = p_.k.data + line * p_.head_dim;
      const Cache* const values = p_.v.data + line * p_.value_dim;
      char* const to = own_memory(wave_id()) + stage * 2 * chunk_bytes;
      INGOT_UNROLL
      for (int i = 0; i < pieces / 2; ++i) {
        const int offset = static_cast<u32>(32 * i + lane_id()) / pieces;
        const int own = static_cast<u32>(32 * i + lane_id()) % pieces;
        const int element = own * (dim / pieces);
        const bool is_seen = sees(piece, key + offset);
        copy_async<16>(to + place_of(offset, own), keys + offset * p_.head_dim + element,
                       is_seen && (p_.head_dim == dim || element < p_.head_dim));
        copy_async<16>(to + chunk_bytes + place_of(offset, own), values + offset * p_.value_dim + element,
                       is_seen && (p_.value_dim == dim || element < p_.value_dim));
      }
    }
    commit_copies();
  }

  /// Leaves each wave's part in shared memory.
  INGOT_DEVICE void attend(const Piece& piece) const {
    constexpr int stages = Config::stages;
    int pages = pages_from(piece, piece.begin);
    const T* query =
        p_.q.at(0, piece.head_group * Config::group + smaller(quad(), Config::group - 1), piece.token);
    if (plans_early && piece.is_first) {
      INGOT_NO_UNROLL
      for (int i = 0; i < stages; ++i) prefetch_chunk(piece, piece.begin + i, shuffle(pages, i));
      pdl_wait();
    }
    u32 q[dim / 8];
    INGOT_NO_UNROLL
    for (int i = 0; i < stages; ++i) copy_chunk(piece, piece.begin + i, shuffle(pages, i), i);
    const float unit = load_query(q, query);
    // For the quad's element of each eight, of heads 2 * member and the next.
    float o[dim / 16][4] = {};
    // For the quad's head.
    float largest = -infinity;
    float sum = 0;

    INGOT_NO_UNROLL
    for (int tile = piece.begin, stage = 0; has_chunk(piece, tile);
         ++tile, stage = stage + 1 == stages ? 0 : stage + 1) {
      const int turn = (tile + stages - piece.begin) % 32;
      if (turn == 0) pages = pages_from(piece, tile + stages);
      const char* const keys = own_memory(wave_id()) + stage * 2 * chunk_bytes;
      wait_for_copies<stages - 1>();
      sync_wave();
      float s[2][4] = {};
      multiply_keys(s, q, keys);
      float weights[4];
      float found = largest;
      INGOT_UNROLL
      for (int j = 0; j < 4; ++j) {
        weights[j] = sees(piece, key_in(piece, tile) + j / 2 * 8 + 2 * member() + j % 2)
                         ? p_.scaled(s[j / 2][j % 2] * unit)
                         : -infinity;
        found = fmaxf(found, weights[j]);
      }
      found = fmaxf(found, shuffle_xor(found, 1));
      found = fmaxf(found, shuffle_xor(found, 2));
      const float rescale = Softmax::weight(largest - Softmax::pivot(found));
      largest = found;
      INGOT_UNROLL
      for (int j = 0; j < 4; ++j) weights[j] = Softmax::weight(weights[j] - Softmax::pivot(found));
      // The sum is that of the rounded weights.
      const Vector<Operand, 4> b = encode_vector<Operand, 4>(weights);
      decode_vector(b, weights);
      sum = sum * rescale + (weights[0] + weights[1]) + (weights[2] + weights[3]);

      const float factors[2] = {shuffle(rescale, 8 * member()), shuffle(rescale, 8 * member() + 4)};
      multiply_values(o, factors, b, keys + chunk_bytes);
      sync_wave();
      copy_chunk(piece, tile + stages, shuffle(pages, turn), stage);
    }

    sum += shuffle_xor(sum, 1);
    sum += shuffle_xor(sum, 2);
    float* const part = part_of(wave_id());
    const float statistics[2] = {largest, sum};
    if (member() == 0 && quad() < Config::group)
      store_vector(part + quad() * pitch + dim, encode_vector<float, 2>(statistics));
    INGOT_UNROLL
    for (int i = 0; i < dim / 4; ++i) {
      const int head = 2 * member() + i % 2;
      const int element = is_fp8 ? i / 4 * 16 + 2 * quad() + i / 2 % 2 : i / 2 * 8 + quad();
      if (head < Config::group) part[head * pitch + element] = o[i / 4][i % 4];
    }
  }
#endif

  /// Each thread finishes so many adjacent elements.
  static constexpr int width = Config::group * dim > 2 * threads ? 4 : 2;

  /// Some elements of a head's O, with its statistics.
  struct Combined {
    float o[width] = {};
    float statistics[2] = {-infinity, 0};
  };

  /// `line(i)` gives the head's line in each of `count` parts.
  template <int at_once, class Line>
  static INGOT_DEVICE Combined combined(int count, int column, Line line) {
    Combined all;
    auto& [largest, sum] = all.statistics;
    INGOT_NO_UNROLL
    for (int first = 0; first < count; first += at_once) {
      Vector<float, width> o[at_once];
      Vector<float, 2> statistics[at_once];
      float found = largest;
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        const float* own = line(smaller(first + i, count - 1));
        o[i] = load_vector<width>(own + column);
        statistics[i] = load_vector<2>(own + dim);
        found = fmaxf(found, statistics[i][0]);
      }
      const float rescale = first == 0 ? 0 : Softmax::weight(largest - Softmax::pivot(found));
      largest = found;
      sum *= rescale;
      INGOT_UNROLL
      for (int e = 0; e < width; ++e) all.o[e] *= rescale;
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        const float weight =
            first + i < count ? Softmax::weight(statistics[i][0] - Softmax::pivot(found)) : 0;
        sum += statistics[i][1] * weight;
        INGOT_UNROLL
        for (int e = 0; e < width; ++e) all.o[e] += o[i][e] * weight;
      }
    }
    return all;
  }

  INGOT_DEVICE void store(const Piece& piece, int head, int column, Combined all) const {
    if (column >= p_.value_dim) return;
    head += piece.head_group * Config::group;
    float sum = all.statistics[1];
    if constexpr (Config::has_sinks) {
      constexpr auto unit = static_cast<float>(Softmax::in_base_two ? Softmax::log2_e : 1);
      sum += Softmax::weight(p_.sinks[head] * unit - Softmax::pivot(all.statistics[0]));
    }
    INGOT_UNROLL
    for (int e = 0; e < width; ++e) all.o[e] *= quick_reciprocal(sum);
    store_vector(p_.out.at(0, head, piece.token) + column, encode_vector<T, width>(all.o));
  }

  template <class Visit>
  static INGOT_DEVICE void for_own_elements(Visit visit) {
    INGOT_NO_UNROLL
    for (u32 item = thread_id(); item < Config::group * dim / width; item += threads)
      visit(static_cast<int>(item / (dim / width)), static_cast<int>(item % (dim / width) * width));
  }

  /// A block has two parts in global memory: for a head that it continues, and then for one that it starts.
  INGOT_DEVICE void finish(const Piece& piece) const {
    const auto line_in = [&](int i, int head) {
      return p_.partials + 2 * piece.first_block * part_floats +
             (larger(2 * i, 1) * part_floats + head * pitch);
    };
    for_own_elements([&](int head, int column) {
      const Combined all =
          combined<waves>(waves, column, [&](int wave) { return part_of(wave) + head * pitch; });
      if (piece.blocks == 1) return store(piece, head, column, all);
      float* const line = line_in(block_id() - piece.first_block, head);
      store_vector(line + column, encode_vector<float, width>(all.o));
      if (column == 0) store_vector(line + dim, encode_vector<float, 2>(all.statistics));
    });
    if (piece.blocks == 1 || !arrives_last(p_.counters + piece.first_block, piece.blocks, notes())) return;
    for_own_elements([&](int head, int column) {
      store(piece, head, column, combined<10>(piece.blocks, column, [&](int i) { return line_in(i, head); }));
    });
  }

  const PagedAttention<Config>& p_;
  const Divisor tiles_per_span_;
  /// Spans: each block's, and this block's run of them.
  int share_;
  int begin_;
  int end_;
};

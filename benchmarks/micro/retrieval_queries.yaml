# Queries for `micro.retrieval`, and what counts as a right hit. They are model-labelled: a model
# looked at the frames and crops, and wrote them before any query was run.
#
# A thing has `people` (ids of MOTChallenge's ground truth), a `path` (rows of frame, x0, y0, x1,
# y1, between which its box is interpolated), or a box that a hit must lie `inside`.
things:
  white van: {source: walkers, path: [[0, 652, 43, 722, 100], [299, 652, 43, 722, 100]]}
  teal car: {source: walkers, path: [[0, 734, 51, 768, 96], [299, 734, 51, 768, 96]]}
  red jacket: {source: walkers, people: [11]}
  pale jacket: {source: walkers, people: [16]}
  blonde woman: {source: walkers, people: [12]}
  all in black: {source: walkers, people: [1, 19]}
  leather jacket: {source: walkers, people: [14, 15]}
  brown jacket: {source: walkers, people: [9]}
  bald man: {source: walkers, people: [13]}
  striped top: {source: walkers, people: [17]}
  grey hatchback: {source: highway, path: [[0, 601, 434, 666, 483], [149, 596, 434, 660, 482]]}
  black suv:
    source: highway
    path: [[0, 294, 426, 406, 493], [22, 334, 430, 428, 492], [60, 384, 430, 446, 479], [111, 436, 433, 472, 468]]
  blue sedan:
    source: highway
    path: [[0, 413, 436, 516, 504], [43, 436, 436, 524, 498], [149, 456, 437, 531, 489]]
  red car: {source: highway, path: [[18, 143, 433, 225, 455], [26, 0, 428, 89, 456]]}
  white hatchback: {source: highway, path: [[30, 1101, 400, 1147, 418], [149, 1180, 411, 1221, 430]]}
  white sedan: {source: highway, path: [[30, 1192, 394, 1258, 410], [105, 1236, 398, 1279, 421]]}
  semi truck:
    source: highway
    path: [[0, 975, 385, 1060, 420], [92, 1007, 390, 1101, 431], [149, 1017, 397, 1114, 439]]
  box truck: {source: highway, path: [[110, 310, 422, 355, 446], [120, 290, 422, 341, 447]]}
  traffic: {source: highway, inside: [0, 375, 1280, 515]}
  woman:
    source: person_dog
    path: [[0, 225, 211, 481, 557], [65, 215, 79, 404, 563], [97, 235, 113, 547, 564], [155, 128, 245, 388, 559],
           [174, 147, 79, 432, 556], [240, 146, 82, 335, 565], [288, 269, 183, 542, 562]]
  dog:
    source: person_dog
    path: [[0, 406, 380, 702, 547], [5, 437, 371, 776, 547], [34, 576, 327, 678, 530], [37, 551, 399, 763, 548],
           [47, 719, 233, 961, 537], [62, 895, 385, 1279, 553], [67, 1138, 385, 1279, 538], [107, 1134, 401, 1279, 554],
           [118, 927, 390, 1275, 560], [132, 647, 395, 1093, 559], [142, 460, 388, 844, 567], [153, 365, 376, 671, 555],
           [182, 489, 352, 628, 543], [202, 713, 244, 938, 534], [223, 817, 415, 930, 563], [244, 543, 413, 944, 632],
           [261, 399, 400, 676, 618], [288, 493, 371, 720, 562]]
  leash: {source: person_dog, path: [[0, 577, 511, 731, 597], [10, 569, 513, 729, 598]]}

# Each query has the things that are right as its first hit. With none, it must find nothing.
sets:
  first three:
    a white van: [white van]
    a person in a red jacket: [red jacket]
    a dog: [dog]
  twenty:
    a black SUV: [black suv]
    blue sedan: [blue sedan]
    a semi truck: [semi truck]
    a red car: [red car]
    a turquoise car: [teal car]
    white hatchback: [white hatchback]
    the back of a dark grey car: [grey hatchback, black suv]
    a lorry with writing on its trailer: [semi truck]
    a parked delivery van: [white van]
    a woman with long brown hair: [woman]
    woman in a white t-shirt and jeans: [woman]
    a brown and white dog: [dog]
    an animal: [dog]
    a dog leash: [leash, dog]
    someone in a light blue coat: [pale jacket]
    a person wearing a white hat: [pale jacket]
    a man dressed all in black: [all in black, leather jacket]
    a blonde woman in a black coat: [blonde woman]
    man in a dark jacket and blue jeans: [brown jacket, bald man, striped top]
    a person carrying a bag: [pale jacket, red jacket]
  plain:
    a person: &people [red jacket, pale jacket, blonde woman, all in black, leather jacket, brown jacket, bald man, striped top, woman]
    people: *people
    a car: [traffic, teal car]
    car: [traffic, teal car]
    red jacket: [red jacket]
    A WHITE VAN.: [white van]
    dog: [dog]
    truck: [semi truck, box truck, white van]
  absent, far:
    an elephant: []
    a giraffe: []
    a pizza: []
    a sailing boat: []
    a grand piano: []
    a helicopter: []
    a bowl of fruit: []
    a laptop: []
  absent, near:
    a yellow school bus: []
    a motorcycle: []
    a person riding a bicycle: []
    a horse: []
    a black cat: []
    a fire engine: []
    a person with an umbrella: []
    a worker in an orange safety vest: []
    a baby in a stroller: []
    a yellow sports car: []
  held back:
    dark blue Honda Civic: [blue sedan]
    a black crossover seen from behind: [black suv, grey hatchback]
    tractor-trailer: [semi truck]
    a white car: [white hatchback, white sedan, white van]
    a light blue minivan: [teal car]
    a cargo van with two rear windows: [white van]
    a vehicle with a yellow number plate: [teal car, white van]
    a big white truck on the highway: [semi truck, box truck]
    a girl: [woman, pale jacket]
    a young woman in white sneakers: [woman]
    lady standing in front of bushes: [woman]
    Australian shepherd: [dog]
    a pet wearing a harness: [dog]
    puppy: [dog]
    red and navy puffer jacket: [red jacket]
    a person in a pale hooded jacket: [pale jacket]
    a bald man: [bald man]
    a man in a striped sweater: [striped top]
    someone holding a piece of paper: [leather jacket, red jacket]
    a pedestrian in a long black coat: [all in black, blonde woman]
  held back, absent far:
    a zebra: []
    a penguin: []
    a birthday cake: []
    a submarine: []
    a guitar: []
    a dinosaur: []
    sofa: []
    a hot air balloon: []
  held back, absent near:
    a police car: []
    a tractor: []
    a train: []
    a cow: []
    a person in a wheelchair: []
    a man in a yellow raincoat: []
    a child on a scooter: []
    an ambulance: []
    a black labrador: []
    a woman in a pink dress: []
